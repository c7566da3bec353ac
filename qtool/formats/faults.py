"""What can be wrong with a model, raised where its path is not at hand. `load` and `write` add the path."""

from __future__ import annotations

EXPORT_AGAIN = "Download or export it again."


class Fault(Exception):
    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy


class Damaged(Fault):
    """The file contradicts its format or itself."""

    def __init__(self, detail: str, remedy: str = EXPORT_AGAIN) -> None:
        super().__init__(f"the model is damaged: {detail}", remedy)


class Unsupported(Fault):
    """The file may be sound, but qtool cannot take it."""

    @classmethod
    def beyond(cls, found: str, limit: int) -> Unsupported:
        return cls(f"the model has {found}, and the limit is {limit:,}", "If it is not damaged, split it into parts.")
