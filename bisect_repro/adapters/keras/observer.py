"""What the adapter's hooks share."""

import keras

from bisect_repro.adapters.keras import advice
from bisect_repro.recording.hooks import Hooks


class Observer(Hooks):
    _advised = False

    def listening(self) -> bool:
        # The generator watch is paused while a compiler reads the program.
        return super().listening() and not self.context.generators.paused

    def advise(self) -> None:
        """Called on real work, since importing TensorFlow imports Keras too."""
        if not self._advised:
            self._advised = True
            facts = {"keras": keras.__version__, "Keras back end": keras.config.backend()}
            self.recorder.writer.note("environment", facts)
            self.recorder.writer.note("advice", advice.ADVICE)
