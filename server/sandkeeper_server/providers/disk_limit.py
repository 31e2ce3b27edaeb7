"""The rule by which providers enforce a disk limit from measurements, where there are no quotas.

An instance is killed when it is over its limit and has grown. One that wakes over its limit may run as long
as it does not grow, so that its user can delete files.
"""

from dataclasses import dataclass

SLACK_BYTES = 4 << 20
"""Growth that does not count, since the guest's own records grow a little even during a clean-up."""
UNMEASURABLE = 1 << 62
"""The size given to a tree that is too deep to measure."""
ADVICE = "Its files are kept: start it again and delete some."
_VOLUME_ADVICE = "Its files are kept: delete some, from a sandbox that mounts it with allow_full."


def describe_use(used: int) -> str:
    return "too many levels of directories" if used == UNMEASURABLE else f"{used} bytes"


@dataclass
class DiskUse:
    least: int | None = None
    """The least that the instance has used: 0 if it began with no files, None until it is measured."""

    def judge(self, used: int, limit: int) -> str | None:
        """Take a measurement. If the instance must be killed, returns the explanation for its log."""
        self.least = used if self.least is None else min(used, self.least)
        if used <= max(limit, self.least + SLACK_BYTES):
            return None
        return (
            f"The sandbox was killed with {describe_use(used)} on disk, over its limit of {limit}. {ADVICE}"
        )


@dataclass
class VolumeUse(DiskUse):
    """Nothing says who wrote what, so one that is over its limit and has grown ends all who may write it."""

    def admit_writer(self, used: int) -> None:
        """Take the measurement that a new writer was let in by. It answers only for growth from there."""
        self.least = used

    def judge_writers(self, used: int, limit: int) -> str | None:
        """Take a measurement. If the writers must be killed, returns what the volume did, for `verdict`."""
        if self.judge(used, limit) is None:
            return None
        self.least = None  # The killed ones may write a little more.
        return f"has {describe_use(used)}, over its limit of {limit}"

    @staticmethod
    def verdict(volume: str, offence: str) -> str:
        cause = f"it can write volume '{volume}', which {offence}"
        return f"The sandbox was killed because {cause}. {_VOLUME_ADVICE}"
