"""What the launcher asks of the processes it starts. It travels as a file in a spool folder that they all share."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from bisect_repro.options import Options

SPOOL_VARIABLE = "BISECT_REPRO_SPOOL"


@dataclass(frozen=True, kw_only=True)
class Plan:
    output: str
    options: Options
    stop_after: int | None = None  # end the script once this many steps are done

    def save(self, spool: Path) -> None:
        (spool / "plan.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, spool: Path) -> Self:
        fields = json.loads((spool / "plan.json").read_text())
        options = fields.pop("options")
        options |= {"steps": tuple(map(tuple, options["steps"])), "layers": tuple(options["layers"])}
        return cls(options=Options(**options), **fields)


def sibling(output: Path, label: str) -> Path:
    """Where a further training process of the same command writes: a.h5 has a.rank1.h5 beside it."""
    return output.with_name(f"{output.stem}.{label}{output.suffix}")
