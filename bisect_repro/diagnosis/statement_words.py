"""The statement at which a difference began, in words."""

from bisect_repro.comparison.statements.changes import Differs, how_it_differs
from bisect_repro.comparison.statements.origins import Origin
from bisect_repro.comparison.statements.pairing import Both, Ran
from bisect_repro.diagnosis import wording
from bisect_repro.trace.reader import Reader
from bisect_repro.trace.statements import BRANCH, RESULT, WRITTEN, Callee

RECORD_THEM = "Capture both runs with --lines, or use `bisect-repro check`, to see the statement at which it begins."


def place_of(origin: Origin) -> str:
    return _place_of(origin.query or origin.ran)


def _place_of(ran: Ran) -> str:
    line = wording.line(ran.stack)
    return f"the loop at {line}" if ran.statement.is_loop else line


def release_of(run: Reader, callee: Callee) -> str:
    return " ".join(run.noted.distributions.get(callee.package, (callee.package,)))


def libraries_of(run: Reader, origin: Origin) -> str:
    """Those that the statement calls, with their versions. Empty if it calls none."""
    callees = (origin.query or origin.ran).statement.callees
    return wording.listing(release_of(run, callee) for callee in callees)


def about(run: Reader, origin: Origin) -> list[str]:
    """What the statement was given and what it gave, what it calls, and what of that could not be seen."""
    if origin.follows_an_edit:
        return _about_an_edit(origin)
    given = "gets equal inputs" if origin.is_clean else "gets inputs that differ, but perhaps only in a time or a name"
    sentences = [wording.sentence(f"{_place_of(origin.ran)} {given}, and {_gives(origin)}")]
    calls: dict[str, list[str]] = {}
    for callee in origin.ran.statement.callees:
        calls.setdefault(release_of(run, callee), []).append(callee.name)
    sentences += [f"It calls {wording.listing(names)} of {release}." for release, names in calls.items()]
    if origin.ran.visit.others_ran:
        sentences.append("Other threads were at work while it ran.")
    unread = wording.listing(f"`{name}`" for name in origin.unread_inputs)
    if origin.earlier_uses:
        uses = wording.listing(map(_place_of, origin.earlier_uses))
        likeliest = f" The likeliest is {place_of(origin)}." if origin.query else ""
        handle = unread or "The open file"
        sentences.append(
            f"{handle} cannot be read, so it may have begun where that was used before: {uses}.{likeliest}"
        )
    elif origin.query:
        sentences.append(f"It goes through what {place_of(origin)} set up, and that is given no seed.")
    elif unread:
        sentences.append(f"Not all of {unread} can be read, so a difference in that would first show here.")
    if origin.ran.visit.is_partial:
        sentences.append("Only the first visits of the statements within it were recorded, and those agree.")
    return sentences


def _about_an_edit(origin: Origin) -> list[str]:
    ran, other = origin.ran, origin.ran.partners_statement
    if not (ran.is_rewritten and other):
        return [f"{ran.statement.frame.file} was edited, and the inputs of {wording.line(ran.stack)} already differ."]
    sentences = [wording.sentence(f"{_place_of(ran)} was edited, and {_gives(origin)}")]
    if other.frame.source != ran.statement.frame.source:  # only the first line of each is known
        sentences.append(f"Run B has `{other.frame.source}` there.")
    return sentences


def _gives(origin: Origin) -> str:
    value = origin.value
    if value is None:
        return "gives another result"
    if value.name == BRANCH:
        return "goes another way"
    if value.name.startswith(WRITTEN):
        return "writes a file with other contents"
    if value.name == RESULT:
        return f"returns another value: {_how(value)}"
    if value.name not in origin.ran.visit.outputs and origin.ran.children:
        return f"passes on another `{value.name}`: {_how(value)}"
    return f"gives another `{value.name}`: {_how(value)}"


def _how(value: Both) -> str:
    kind = value.a.kind
    items = "rows" if "," in kind else "items"
    match how_it_differs(value):
        case Differs.IN_SIZE:
            return wording.both(kind, value.b.kind)
        case Differs.IN_ORDER:
            return f"{kind}, with the same {items} in another order"
        case Differs.IN_ROUNDING:
            return f"{kind}, with differences as small as rounding"
    return f"{kind}, with other {items}" if "[" in kind else kind
