"""What EasySpec's layer groups cost in acceptance, and save in drafting time.

    python -m pipeline.bench.drafters.easyspec CACHE EVAL.jsonl[,...] method=osd draft.model=NAME

The serving code drafts chains along the target's greedy replies, and moves on as verification
would. Acceptance is the accepted share of the drafted tokens. It is the same on any number of
ranks, so one measures it. With tensor_parallel=N, only the time is measured, on N Ray actors, with
the first rank alone, the group sizes, and the split of the MLPs taking turns.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from conf.errors import UserError
from conf.schema import Config
from datastore.records import Trace
from pipeline.bench.cli import BenchmarkParser, comma_separated, run_as_script
from pipeline.bench.drafters.recordings import recorded_examples
from pipeline.bench.harness import Measurement, interleave
from pipeline.bench.model import BenchModel, with_cache_tokens
from pipeline.bench.proposers import likeliest_token, proposer_context, started_sequence
from pipeline.bench.stats import format_range, speed_up, tokens_per_second
from pipeline.bench.tensor_parallel import run_on_ranks
from pipeline.launch.cluster import open_cluster
from serving.core.tree import Node, Tree
from serving.distributed.executor import TensorParallelExecutor
from serving.models.causal_lm import CausalLM
from serving.models.draft.drafter import DrafterSpec
from serving.spec_decode.proposer import Proposal
from serving.spec_decode.proposers.draft_model import DraftModelProposer

CHAIN_LENGTH = 5
GROUP_SIZES = (1, 2, 4)
TIMED_CHAINS = 8  # of each reply
ONE_RANK = "one rank"


class Setting(NamedTuple):
    group_size: int
    calibrated: bool  # each step's first pass remakes the accepted tokens' keys and values exactly


SETTINGS = (
    Setting(1, calibrated=True),
    Setting(2, calibrated=True),
    Setting(4, calibrated=True),
    Setting(2, calibrated=False),
    Setting(4, calibrated=False),
)


class ChainWalk:
    """Drafts chains along some recorded replies, all at once."""

    def __init__(self, proposer: DraftModelProposer, traces: Sequence[Trace]) -> None:
        self.drafted = 0
        self.accepted = 0
        self._proposer = proposer
        self._texts = {started_sequence(trace): trace.tokens for trace in traces}
        self._drop_finished()

    @property
    def done(self) -> bool:
        return not self._texts

    def step(self) -> None:
        """Draft one chain for each reply, and move past the tokens that the target would emit."""
        roots = [Tree(seq).root for seq in self._texts]
        for root, proposal in zip(roots, self._proposer.propose(roots), strict=True):
            if proposal is None:
                raise UserError("the replies do not fit the cache; raise engine.cache_tokens")
            ahead = self._texts[root.seq][len(root.seq.tokens) :]
            accepted = self._count_accepted(root, proposal, ahead[:CHAIN_LENGTH])
            root.seq.tokens += ahead[: accepted + 1]
            self.drafted += CHAIN_LENGTH
            self.accepted += accepted
        self._drop_finished()

    def _count_accepted(self, node: Node, proposal: Proposal | None, tokens: list[int]) -> int:
        for token in tokens:
            if likeliest_token(proposal) != token:
                break
            node = node.child(token, 1.0, self._proposer.name)
            (proposal,) = self._proposer.propose([node])
        return node.depth

    def close(self) -> None:
        for seq in self._texts:
            self._proposer.release(seq)

    def _drop_finished(self) -> None:
        for seq, text in list(self._texts.items()):
            if len(seq.tokens) + CHAIN_LENGTH > len(text):
                self._proposer.release(seq)
                del self._texts[seq]


class ChainTimes(NamedTuple):
    groups: list[str]  # as `describe_groups` gives them
    rounds: dict[str, list[Measurement]]  # chains and their time, for each reply


def run(config: Config, cache: Path, eval_files: Sequence[str]) -> None:
    if not config.draft.model:
        raise UserError("easyspec needs method=osd and draft.model=NAME")
    # Every setting must compute its own keys and values, so nothing is shared by prefix.
    config = replace(
        config,
        engine=replace(config.engine, prefix_cache=False),
        draft=replace(
            config.draft, layer_groups=GROUP_SIZES, model_depth=CHAIN_LENGTH, confidence=0
        ),
    )
    config = with_cache_tokens(config, 8192)
    model = BenchModel(config)
    eval_sets = {}
    for file in eval_files:
        examples = recorded_examples(model, cache, file, config.eval_limit)
        traces = [example.trace for example in examples]
        if all(len(trace.tokens) - trace.prompt_length <= CHAIN_LENGTH for trace in traces):
            raise UserError(f"no reply to {file} is longer than a chain")
        eval_sets[Path(file).name] = traces

    if config.tensor_parallel == 1:
        ctx = proposer_context(config, config.draft, model.drafter_spec, model.target)
        proposer = DraftModelProposer(ctx)
        print(*describe_groups(proposer), sep="\n", flush=True)
        report_acceptance(proposer, eval_sets)
        return
    traces = [trace for each in eval_sets.values() for trace in each]
    measure = partial(time_chains, config, model.drafter_spec, traces)
    with open_cluster(config):
        times = run_on_ranks(config, model.checkpoint.spec.head_dim, measure)
    print(*times.groups, sep="\n")
    if len(times.rounds[ONE_RANK]) < 2:
        raise UserError("fewer than two replies are long enough to time")
    for name, rounds in times.rounds.items():
        ratio = format_range(speed_up(rounds, times.rounds[ONE_RANK]))
        print(f"{name}: {1000 / tokens_per_second(rounds):.1f} ms a chain, {ratio} times as fast")


def describe_groups(proposer: DraftModelProposer) -> list[str]:
    """List, for each size, the first layer of every group that has more than one."""
    return [
        f"{size} {[group[0] for group in proposer.groups[size] if len(group) > 1]}"
        for size in GROUP_SIZES[1:]
    ]


def report_acceptance(proposer: DraftModelProposer, eval_sets: Mapping[str, list[Trace]]) -> None:
    for setting in SETTINGS:
        walks = {name: walk_with(proposer, setting, traces) for name, traces in eval_sets.items()}
        shares = {name: walk.accepted / walk.drafted for name, walk in walks.items()}
        accepted = sum(walk.accepted for walk in walks.values())
        shares["all"] = accepted / sum(walk.drafted for walk in walks.values())
        listed = ", ".join(f"{name} {share:.3f}" for name, share in shares.items())
        size, calibrated = setting
        print(f"groups of {size}, calibrated {calibrated}: {listed}", flush=True)


def walk_with(proposer: DraftModelProposer, setting: Setting, traces: list[Trace]) -> ChainWalk:
    """Walk the replies to their ends under one setting. Prompts are always computed exactly."""
    proposer.begin_step(setting.group_size)
    walk = ChainWalk(proposer, traces)
    walk.step()
    exact = proposer.groups[1]  # the grouping of each step's first pass
    if not setting.calibrated:
        proposer.groups[1] = proposer.groups[setting.group_size]
    while not walk.done:
        walk.step()
    proposer.groups[1] = exact
    return walk


def time_chains(
    config: Config, drafter_spec: DrafterSpec, traces: list[Trace], ranks: TensorParallelExecutor
) -> ChainTimes:
    """Time one chain at a time, on the first of the ranks."""
    target = CausalLM(drafter_spec.target, ranks.backend)
    ctx = proposer_context(config, config.draft, drafter_spec, target)
    alone = DraftModelProposer(replace(ctx, config=replace(ctx.config, layer_groups=(1,))))
    whole = DraftModelProposer(ctx, ranks, split_mlps=False)
    contestants = {ONE_RANK: (alone, 1)}
    contestants |= {f"groups of {size}": (whole, size) for size in GROUP_SIZES}
    if ranks.group.shares_memory:
        split = DraftModelProposer(ctx, ranks)
        contestants |= {f"split MLPs, groups of {size}": (split, size) for size in GROUP_SIZES}
    rounds: dict[str, list[Measurement]] = {name: [] for name in contestants}
    for trace in traces:
        walks = {name: ChainWalk(proposer, [trace]) for name, (proposer, _) in contestants.items()}
        seconds: dict[str, list[float]] = {name: [] for name in contestants}
        for step, order in interleave(list(contestants), range(TIMED_CHAINS + 1)):
            for name in (name for name in order if not walks[name].done):
                proposer, size = contestants[name]
                proposer.begin_step(size)
                started_at = time.perf_counter()
                walks[name].step()
                if step:  # the first has the prompt
                    seconds[name].append(time.perf_counter() - started_at)
        for name, walk in walks.items():
            walk.close()
            if all(seconds.values()):
                rounds[name].append(Measurement(len(seconds[name]), sum(seconds[name])))
    return ChainTimes(describe_groups(whole), rounds)


def main(argv: Sequence[str] | None = None) -> None:
    parser = BenchmarkParser(__doc__)
    parser.add_argument("cache", type=Path, metavar="CACHE", help="keeps the target's traces")
    parser.add_argument("eval_files", type=comma_separated, metavar="EVAL.jsonl[,...]")
    options, _, config = parser.parse_with_config(argv)
    run(config, options.cache, options.eval_files)


if __name__ == "__main__":
    run_as_script(main)
