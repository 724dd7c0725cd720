"""What is known of each case so far, and of the comparison as a whole."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from loaderbench.cases import Case
from loaderbench.gate.change.plan import Extent, Place
from loaderbench.gate.instruments.instrument import Stage
from loaderbench.gate.instruments.sampling import SampledProfile
from loaderbench.gate.queue.sequential import PairedTest
from loaderbench.gate.verdicts import TimeChange, Verdict


@dataclass
class Standing:
    """One case in a comparison that is under way."""

    case: Case
    position: int  # in the suite
    verdict: Verdict  # from the exact evidence
    is_small: bool = False  # its untimed runs are at the suite's small size
    # How far the change reaches it, or None while that is not known.
    extent: Extent | None = None
    fired: set[int] = field(default_factory=set)  # the probes, in any of its runs
    done: set[Stage] = field(default_factory=set)
    holds_more: bool = False  # memory on the head, by a rough figure
    functions: set[Place] = field(default_factory=set)  # the changed ones that it runs
    profile: SampledProfile | None = None  # on the head
    cost: float = 0  # the seconds of a block, as the exact evidence suggests
    peak: int = 0  # bytes that one of its processes needs
    test: PairedTest | None = None
    deciding: PairedTest | None = None  # the test that has confirmed or dismissed a slowdown
    stage: TimeChange | None = None  # and these say where a confirmed one lies
    grown: tuple[TimeChange, ...] = ()


@dataclass(frozen=True)
class Outlook:
    """What the order of work depends on, beside each case's own standing."""

    thorough: bool = False
    is_large: bool = False  # the suite has more cases than may get a turn
    turns: Mapping[str, int] = field(default_factory=dict)  # that each module has used up
    is_late: bool = False  # half of the time to the deadline has passed
    is_uncovered: bool = False  # part of the change is not covered yet
    is_decided: bool = False  # a case is worse, in a way that is not accepted
    may_gain: bool = False  # some case looks much faster, so the answer is to weigh gain and loss
    sharpest: frozenset[str] = frozenset()
    budget_left: float = float("inf")  # seconds for all timing
    sharpening_left: float = float("inf")  # seconds for timing beyond ruling out a large slowdown
