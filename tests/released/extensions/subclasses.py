"""One subclass of each kind in release 0.1's docs/extending.md, written as for that release."""

from operator import attrgetter

from serving.drafters.itself import SelfSource
from serving.drafters.kit import Kit
from serving.drafters.policies.base import Explorer, Growth, heaviest
from serving.drafters.retriever import Continuations, Retriever
from serving.drafters.source import Opinion, Source
from serving.engine.job import Job


class Echo(Retriever):
    """Proposes what followed each earlier occurrence of the newest token."""

    name = "echo"

    def __init__(self, kit: Kit) -> None:
        super().__init__(kit=kit)

    def continuations(self, job: Job) -> Continuations:
        depth = self.kit.config.depth
        starts = [at for at, token in enumerate(job.tokens[:-1], 1) if token == job.tokens[-1]]
        return [(job.tokens[start : start + depth], start) for start in starts]


class Narrowing(Explorer):
    """Grows a wide tree with every public step of `Growth`, and keeps three nodes of it."""

    def explore(self, growth: Growth, sources, budget):
        (source,) = sources
        first = []
        for root, offers in growth.offers(source=source, nodes=growth.roots).items():
            for token, chance in offers.items():
                assert growth.opinions[root].chances[token] == chance
                first.append(growth.add(parent=root, token=token, chance=chance, source=source))
        second = growth.expand(source=source, nodes=first, width=self.config.width)
        growth.by_level(source, second, 1, 1)
        growth.by_level(source, second, 1, self.kit.config.depth, choose=lambda level: level[:1])
        for root in growth.roots:
            growth.keep_only(root, heaviest(growth.nodes(root), min(budget, 3)))


class Cautious(SelfSource):
    """Skips the last layer, until a trial on recent tokens shows that this changes the logits."""

    name = "cautious"

    def __init__(self, kit: Kit) -> None:
        super().__init__(kit)
        last = kit.target.spec.layers - 1
        self.skipped = frozenset({2 * last, 2 * last + 1})

    def adapt(self, job: Job) -> None:
        tokens, segment = self.recent(job, 1)
        exact, _ = self.run(tokens, [segment], frozenset())
        skipping, _ = self.run(tokens, [segment], self.skipped)
        assert exact.shape[1] == self.model.spec.vocabulary
        if not exact.equal(skipping):
            self.skipped = frozenset()
            self.depth = min(self.kit.config.depth, 2)


class Recycler(Source):
    """Proposes what the target last expected after the same token, so it reads the logits."""

    name = "recycler"
    replays = False

    def __init__(self, kit: Kit) -> None:
        self.kit = kit
        self._expected = {}

    def propose(self, nodes):
        known = [self._expected.get((node.job.request.tenant, node.token)) for node in nodes]
        return [Opinion(chances=chances, grade=1) if chances else None for chances in known]

    def observe(self, tree, readout):
        for row, node in enumerate(tree.rows):
            self._expected[tree.job.request.tenant, node.token] = readout.likeliest(row)


# What a source could read of each object that it was handed.
ATTRIBUTES = {
    "source": "name cost scratch_slots replays modes mode ready",
    "kit": """
        config.width costs.seconds decode corpora retention
        blueprint.target.tensor blueprint.small blueprint.head blueprint.fingerprint
        cache.kv cache.context cache.features cache.pool.size
        target.backend.device target.embed target.read target.ranks.call
        target.spec.vocabulary target.spec.width target.spec.mlp_width target.spec.layers
        target.spec.taps target.spec.heads target.spec.kv_heads target.spec.head_dim
        target.spec.context target.spec.eps
    """,
    "tree": "job root grown rows parents guesses child_row",
    "node": """
        job context parent depth weight source draws token next_position branch text child
    """,
    "job": """
        tokens prompt_length generated remaining decoding computed pages finish grammar
        sampling.temperature sampling.seed sampling.max_tokens
        request.id request.prompt request.tenant request.learn request.shared request.prediction
    """,
    "readout": "token logprobs likeliest",
}


class Inspector(Source):
    """Proposes one fixed token, and reads all of `ATTRIBUTES` after each pass."""

    name = "inspector"
    modes = (7,)

    def __init__(self, kit: Kit) -> None:
        self.kit = kit
        self.seen = {}  # at the first pass that had a draft

    def propose(self, nodes):
        return [None if node.depth else Opinion({1: 0.9}) for node in nodes]

    def follow(self, tree, readout):
        objects = {
            "source": self,
            "kit": self.kit,
            "tree": tree,
            "node": tree.root,
            "job": tree.job,
            "readout": readout,
        }
        for owner, names in ATTRIBUTES.items():
            for name in names.split():
                self.seen.setdefault(f"{owner}.{name}", attrgetter(name)(objects[owner]))
