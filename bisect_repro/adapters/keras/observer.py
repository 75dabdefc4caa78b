"""What the adapter's hooks share."""

import keras

from bisect_repro.adapters.keras import advice
from bisect_repro.recording.hooking.hooks import Hooks
from bisect_repro.trace.events import Setting


class Observer(Hooks):
    advice = advice.ADVICE

    def describe(self) -> dict[str, Setting]:
        return {"keras": keras.__version__, "Keras back end": keras.config.backend()}

    def listening(self) -> bool:
        # The generator watch is paused while a compiler reads the program.
        return super().listening() and not self.context.generators.paused
