def _before_forward(*arguments: object) -> None:
    """A hook that has nothing left to do."""


_after_forward = _before_forward
