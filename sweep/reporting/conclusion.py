"""The sentences that state a report's findings."""

from collections import Counter

from normsweep.analysis.ranking import NO_WIN_NOTE
from normsweep.reporting.report_data import ReportData
from normsweep.reporting.tables.labels import BASELINE_LABEL, format_margin
from normsweep.reporting.tables.serialization import to_records
from normsweep.utils.text import format_list
from normsweep.verdicts import Verdict

_NO_TREND = "These runs show no clear link between gain and difficulty"


def format_conclusion(data: ReportData) -> str:
    (leader, *others), is_unfinished = data.ranked_rows, data.results.is_unfinished
    if not (leader.selection and leader.verdict):
        return "There is no answer yet: no configuration has finished every fold."
    if not (data.trained_rows and leader.selection.is_trained):
        is_sporadic = any(row.selection and row.selection.is_trained for row in data.ranked_rows)
        qualifier = (" reliably" if is_sporadic else "") + (" so far" if is_unfinished else "")
        return f"No configuration has learnt to segment{qualifier}: add steps or other LRs."
    verdict, configuration = leader.verdict, leader.configuration
    norm = data.get_norm_label(configuration, leader.bn_stats)
    if norm == BASELINE_LABEL:
        norm = "no norm" if is_unfinished else "No norm"
        norm += " besides the network's own" if configuration.fixed_norm_layers else ""
    variant = data.variant_names[configuration.variant]
    clause = (
        f"{'So far, ' if is_unfinished else ''}{norm} at batch size {configuration.batch_size} and "
        f"LR {leader.selection.best_lr:.4g}{f' ({variant})' if variant else ''} ranks first, "
        f"with a DSC of {verdict.mean:.3f}"
    )
    if verdict.ci_low is not None:
        clause += f" (95% CI {verdict.ci_low:.3f} to {verdict.ci_high:.3f})"
    if not (verdicts := [row.verdict for row in others if row.verdict]):
        return f"{clause}; there is nothing to compare it with."
    if all(other.gap_low is None for other in verdicts):
        advice = "" if is_unfinished else ": add seeds"
        return f"{clause}, but one seed cannot show that it is better than the rest{advice}."
    return f"{clause}{_describe_verdicts(verdicts)}."


def get_warnings(data: ReportData) -> list[str]:
    """The caveats of the conclusion."""
    leader, warnings = to_records(data.ranking_table[:1])[0], []
    notes = [
        n
        for n in (leader["note"] or "").split("; ")
        if n and not n.startswith(("add ", NO_WIN_NOTE))
    ]
    if data.trained_rows and notes:
        warnings.append(f"About the leader: {'; '.join(notes)}.")
    if data.store_summary:
        warnings += data.store_summary.scoring_notes
    if ids := format_list([suspect.subject for suspect in data.suspects], 5):
        warnings.append(f"Every leading configuration scores poorly on {ids}: check the labels.")
    return warnings


def describe_gains(data: ReportData) -> str:
    """Whether these runs support the published claim that norms help hard subjects most."""
    claims: dict[str, list[str]] = {}
    for norm, gain in data.gain_slopes.items():
        trend = "grows" if gain.low > 0 else "shrinks" if gain.high < 0 else None
        claim = f"The gain over no norm {trend} with a subject's difficulty"
        claims.setdefault(claim if trend else _NO_TREND, []).append(norm)
    return " ".join(f"{claim} for {', '.join(norms)}." for claim, norms in claims.items())


def _describe_verdicts(verdicts: list[Verdict]) -> str:
    counts: Counter[str] = Counter(verdict.verdict for verdict in verdicts)
    margin = format_margin(max(verdict.margin or 0 for verdict in verdicts))
    claims = {
        "worse": "beats {}",
        "tied": "ties with {} " + f"(margin {margin})",
        "unknown": "cannot yet be distinguished from {} " + f"({_describe_needs(verdicts)})",
    }
    start = ", and " if counts["worse"] else f", but {NO_WIN_NOTE}: it "
    if len(counts) == 1:
        (label,) = counts
        quantifier = "any" if label == "unknown" else "every"
        return start + claims[label].format(f"{quantifier if verdicts[1:] else 'the'} other row")
    *first, last = (text.format(counts[label]) for label, text in claims.items() if counts[label])
    start = f"; of {len(verdicts):,} other rows, it " if counts["worse"] else start
    return f"{start}{', '.join(first)} and {last}"


def _describe_needs(verdicts: list[Verdict]) -> str:
    """The advice for the undecided row that is cheapest to decide."""
    undecided = [verdict for verdict in verdicts if verdict.advice]
    if not (estimated := [v for v in undecided if v.trials_needed or v.subjects_needed]):
        return ", ".join(dict.fromkeys(str(verdict.advice) for verdict in undecided))
    cheapest = min(estimated, key=lambda v: (v.subjects_needed or 0, v.trials_needed or 0))
    return f"{cheapest.advice} to decide {'one' if undecided[1:] else 'it'}"
