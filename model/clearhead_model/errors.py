"""The root of Clearhead's exception tree."""


class ClearheadError(Exception):
    """An error whose message can be shown to a user unchanged."""


class CheckpointError(ClearheadError):
    """The checkpoint is missing or corrupt, or needs a feature that is not implemented."""
