"""The one table that breaks ties between hypotheses."""

from enum import IntEnum, auto


class Sign(IntEnum):
    """What a hypothesis rests on, from the least telling sign to the most.

    It counts only between hypotheses that have the same support, and an equally firm link through the source. Where
    the signs are equal too, the order of `Cause` decides.
    """

    # These are only present, where a draw is known to differ. The rarer at fault, the earlier.
    STATEMENT = auto()  # it says where, and only guesses why
    SYSTEM_ENTROPY = auto()  # scripts name their runs with it too
    OUTSIDE_ORDER = auto()  # of a folder or a pool
    KERNEL_NAMES = auto()  # they say that another kernel ran, and not why
    STRING_HASH = auto()
    NEW_FILE = auto()

    USUAL = auto()

    # These say more than the signs that come with them.
    CUSTOM_KERNEL = auto()  # more than that nothing fits
    TIMING_BESIDE_A_RACE = auto()  # a race's remedy also ends autotuning, so it would prove a race that is not there
    OTHER_LAYOUT = auto()  # it selects the back end and the algorithm
    PERMUTATION = auto()  # of work or of labels, which a set makes and a draw seldom does
    SOURCE_OF_STATE = auto()  # a call or a file that left it. The draws that this shifted show only afterwards
    NAMED_SETTING = auto()  # a mode, a hyperparameter or a count, behind the arguments that it changes
    UNSEEDED_THREAD = auto()  # it differs whether or not threads race
