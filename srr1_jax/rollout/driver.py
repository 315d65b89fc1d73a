"""The host loop that drives many agents through one engine, and runs their tools while slots decode."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field

from srr1_jax.agents import Agent, Generate, Search, Steps, ToolCall
from srr1_jax.episode import Episode, Record
from srr1_jax.errors import UserError
from srr1_jax.rollout.engine import Engine, Generation
from srr1_jax.rollout.tools import Failure, PendingTools


@dataclass(eq=False)
class Job:
    """An episode under way."""

    episode: Episode
    steps: Steps
    identity: tuple[int, int, int, int]  # seed, step, question, sample
    script: Sequence[int] = ()  # ids to take in place of those drawn, to replay an episode
    agent: Agent | None = None  # whose reward scores it
    scores: Record = field(default_factory=dict)
    sampling: tuple[float, float] | None = None  # its own temperature and top-p, in place of the engine's

    def record(self, temperature: float) -> Record:
        """The scored episode as the line that is saved."""
        episode, token_ids = self.episode, bool(self.agent and self.agent.config.log.token_ids)
        counts = {name: getattr(episode, name) for name in ("searches", "sampled_tokens", "input_tokens")}
        # Greedy decoding reports the model's own log-probs.
        sampling = {"temperature": temperature or 1.0} if token_ids else {}
        return episode.to_record(token_ids) | sampling | self.scores | counts


class Driver:
    """`watch(job, finished)` is called whenever an episode has grown; `check()` may raise to abandon all."""

    def __init__(
        self,
        engine: Engine,
        tools: PendingTools[Job],
        watch: Callable[[Job, bool], None],
        check: Callable[[], None],
    ) -> None:
        self._engine, self._tools, self._watch, self._check = engine, tools, watch, check
        self._started = 0  # and not yet finished

    def run(self, queue: deque[list[Job]], share: int) -> None:
        """Take groups from `queue`, which other replicas share, to keep the slots busy until all are done.

        This replica's `share` of the episodes starts at once if it is not much more than its slots. They then
        take turns and end together, where a small second wave would run on with most slots idle.
        """
        slots = share if share <= 1.5 * self._engine.sampler.slots else self._engine.sampler.slots
        finished: list[Generation] = []
        with closing(self._tools):
            while self._started or queue:
                self._check()
                # Agents take their turns while the device works. That round is brief, so they soon rejoin.
                busy = self._engine.launch(brief=bool(finished))
                for generation in finished:
                    self._advance(generation.owner, generation.turn())
                self._refill(queue, slots)
                for job, result in self._tools.results(decoding=busy, has_work=bool(self._engine)):
                    self._advance(job, result)
                finished = self._engine.collect()
                self._after_round()

    def _after_round(self) -> None:
        """The device is idle, and the generations hold all that has been sampled."""

    def _refill(self, queue: deque[list[Job]], slots: int) -> None:
        """An episode that waits for a tool holds no slot, so another may start."""
        while len(self._engine) < slots and self._started < slots + max(slots, self._tools.most):
            try:
                group = queue.popleft()
            except IndexError:
                break
            self._started += len(group)
            for job in group:
                self._advance(job, None)

    def _advance(self, job: Job, answer: object) -> None:
        """Give the agent the answer to its last request, and pass on its next."""
        if isinstance(answer, Failure):
            raise answer.error
        try:
            request = job.steps.send(answer)
        except StopIteration:
            self._end(job)
            return
        self._watch(job, False)
        if isinstance(request, Generate):
            self._generate(job, request)
        elif isinstance(request, Search | ToolCall):
            self._tools.submit(job, request)
        else:
            raise UserError(f"method {job.episode.method} must use `yield from`, not `yield`, on env's calls")

    def _generate(self, job: Job, request: Generate) -> None:
        drawn = job.episode.sampled_tokens
        self._engine.submit(Generation(request, job.identity, drawn, job, job.script[drawn:], job.sampling))

    def _end(self, job: Job) -> None:
        self._started -= 1
        self._watch(job, True)
