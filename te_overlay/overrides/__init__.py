"""The only layer that knows Transformer Engine (TE) and MS-AMP. It translates their arguments."""

from te_overlay.overrides.installer import install, stand_in_for_te, status, uninstall

__all__ = ["install", "stand_in_for_te", "status", "uninstall"]
