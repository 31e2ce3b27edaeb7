"""Types for settings, which accept values as people write them."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_UNIT_SECONDS |= dict.fromkeys(("sec", "secs", "second", "seconds"), 1)
_UNIT_SECONDS |= dict.fromkeys(("min", "mins", "minute", "minutes"), 60)
_UNIT_SECONDS |= {"hour": 3600, "hours": 3600, "day": 86400, "days": 86400}
_NUMBER = r"\d+(?:\.\d+)?"
_TERM = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_SIZE = re.compile(r"\s*\d*\.?\d+\s*[a-z]*\s*", re.IGNORECASE)
_DECIMAL_UNIT = re.compile(r"[\d\s]([kmgtpe])b?\s*$", re.IGNORECASE)
_POINT_OR_THOUSANDS = re.compile(r"(?<!\d)[1-9]\d{0,2}\.\d{3}(?!\d)")


def _seconds(value: Any) -> Any:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    text = str(value).strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    terms = _TERM.findall(text)
    if not terms or _TERM.sub("", text) or any(unit not in _UNIT_SECONDS for _, unit in terms):
        raise ValueError("expected a duration such as 600, 600s, 10m or 1h30m")
    return sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in terms)


Seconds = Annotated[float, BeforeValidator(_seconds), Field(ge=0, allow_inf_nan=False)]
PositiveSeconds = Annotated[Seconds, Field(gt=0)]


def _whole_size(value: Any) -> Any:
    # Pydantic reads as much as it understands and drops the rest, so "1,024 MiB" would be one byte.
    if isinstance(value, bool) or (isinstance(value, str) and not _SIZE.fullmatch(value)):
        raise ValueError(
            "expected one number, with no commas or spaces in it, and a unit, as in 1024MiB or 1.5GiB"
        )
    return value


class Bytes(ByteSize):
    """A size. KiB, MiB and GiB are powers of 1024; k, m, g, KB, MB and GB are powers of 1000."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[Any], handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = super().__get_pydantic_core_schema__(source, handler)
        return core_schema.no_info_before_validator_function(_whole_size, schema)


def ambiguity(text: str, value: object) -> str:
    """A warning if `text`, which was read as `value`, could have meant another amount; else empty."""
    if isinstance(value, ByteSize) and (unit := _DECIMAL_UNIT.search(text)):
        prefix = unit[1].upper()
        return (
            f"read as {value:,} bytes, in powers of 1000, but `sandkeeper` and `docker` use 1024; "
            f"write {prefix}iB or a number of bytes"
        )
    if isinstance(value, ByteSize | float) and _POINT_OR_THOUSANDS.search(text):
        return "the point is read as a decimal point; if it separates thousands, leave it out"
    return ""


class SettingsGroup(BaseModel):
    """The settings of one component. The server's settings are all groups together, in one flat namespace.

    Each field has a default and a docstring, which is its help text. A list is also read from
    comma-separated text.
    """

    # A server validates only the model that joins all groups, so the others are not built.
    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True, defer_build=True)
