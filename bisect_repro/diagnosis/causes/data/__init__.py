"""The values that enter from outside differ."""

from bisect_repro.diagnosis.cause import Cause, CauseInfo
from bisect_repro.diagnosis.causes.data import outside_order, tokens, tolerant, values

INFO = CauseInfo(Cause.DATA, "the data", may_follow=True)
RULES = (*values.RULES, *outside_order.RULES, *tokens.RULES, *tolerant.RULES)
