"""The name of an instance. Plug-ins import it from `contract`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Instance:
    """A sandbox from one start to its stop. Both names are 32 hex digits, stored before it is started."""

    sandbox_uid: str
    instance_id: str
