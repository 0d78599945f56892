"""The only layer that knows Transformer Engine (TE) and MS-AMP. It translates their arguments."""

from te_overlay.overrides.installer import install, stand_in_for_te, status, uninstall
from te_overlay.overrides.msamp.names import initialize
from te_overlay.overrides.te.functions.conversion import from_te, to_te

__all__ = ["from_te", "initialize", "install", "stand_in_for_te", "status", "to_te", "uninstall"]
