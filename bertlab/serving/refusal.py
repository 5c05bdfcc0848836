"""The error that carries an HTTP status."""


class Refusal(Exception):
    """A request that gets this HTTP status in place of an answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
