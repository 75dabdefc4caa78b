"""One event as a row of a report."""

from typing import Any

from bisect_repro.diagnosis import wording
from bisect_repro.diagnosis.findings import frames_to_json
from bisect_repro.trace.events import Event, Kind, Role

_MAX_OUTPUTS = 3


def event_to_json(event: Event) -> dict[str, Any]:
    outputs = [wording.tensor_type(operand.slot) for operand in event.of_role(Role.OUTPUT)]
    return {
        "op": event_name(event),
        "module": event.site.module,
        "outputs": ", ".join(outputs) if len(outputs) <= _MAX_OUTPUTS else wording.count(len(outputs), "tensor"),
        "stack": frames_to_json(event.site.stack[:1]),
    }


def event_name(event: Event) -> str:
    site = event.site
    names = {
        Kind.LAYER: f"output of {site.op}",
        Kind.GRADIENT: f"gradient of {site.op}'s output",
        Kind.SEED: f"{dict(site.arguments).get('generator', 'generator')} {site.op}",
        Kind.ENTRY: f"tensor {site.op}",
    }
    return names.get(site.kind, str(site.op))
