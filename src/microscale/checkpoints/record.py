"""What microscale writes into a container beside the tensors. See docs/checkpoints.md."""

from dataclasses import dataclass, field
from typing import Any

from ..formats import FORMATS, get_activation_format

VERSION = 1
_ORIGIN_KEYS = ("recipe", "method", "scale_rules", "calibration_tokens")


@dataclass(frozen=True)
class Record:
    origin: dict[str, Any] = field(default_factory=dict)  # see models.plan.describe_origin
    activation_format: str | None = None
    # By their names in the container, the formats of tensors whose storage does not tell.
    formats: dict[str, str] = field(default_factory=dict)

    def to_json(self, formats: dict[str, str]) -> dict[str, Any]:
        own = {"version": VERSION, "activation_format": self.activation_format, "formats": formats}
        return self.origin | own

    @classmethod
    def from_json(cls, value: Any, source: str) -> "Record":
        if value is None:
            return cls()
        version = value.get("version") if isinstance(value, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise ValueError(
                f"{source} has format version {version}, but this microscale reads up to "
                f"{VERSION}; upgrade it"
            )
        formats = value.get("formats") if version == VERSION else None
        if not isinstance(formats, dict) or any(str(f) not in FORMATS for f in formats.values()):
            raise ValueError(f"{source} has a damaged microscale record; save the model again")
        get_activation_format(value.get("activation_format"))
        origin = {key: value[key] for key in _ORIGIN_KEYS if key in value}
        return cls(origin, value.get("activation_format"), formats)
