"""RecurrentPPO's own update, without the work that changes no result."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from .updater import Updater

# In padded steps. A smaller minibatch gains nothing from being split.
GROUP_STEPS, MAX_GROUPS = 1024, 4


class RecurrentUpdater(Updater):
    """The stock `RecurrentPPO.train`, with two savings.

    Its policy steps through the sequences in Python if any of them starts an episode, to zero the state there. But the
    buffer begins a new sequence at each such start, so zeroing those first states leaves no start to mark. And its
    sequences are padded to the longest, which the LSTMs are mostly spared by taking those of a like length together.
    """

    def path(self) -> str:
        return "the algorithm's own, on whole sequences"

    def train(self) -> None:
        buffer, policy = self.model.rollout_buffer, self.model.policy
        minibatches, lstms = buffer.get, [*filter(None, (policy.lstm_actor, policy.lstm_critic))]

        def get(batch_size: int | None = None) -> Iterator[Any]:
            for batch in minibatches(batch_size):
                sequences = batch.lstm_states.pi[0].shape[1]
                lengths = batch.mask.reshape(sequences, -1).sum(1).long()
                for lstm in lstms:
                    lstm.forward = functools.partial(_run_in_groups, lstm, lengths)
                yield _with_starts_applied(batch, sequences)

        buffer.get = get
        try:
            super().train()
        finally:
            del buffer.get
            for lstm in lstms:
                vars(lstm).pop("forward", None)


def keep_stored_states(buffer: Any) -> None:
    """Let each sequence of a minibatch go on from its stored state, where sb3-contrib would zero that at a break."""

    def get(batch_size: int | None = None) -> Iterator[Any]:
        for batch in type(buffer).get(buffer, batch_size):
            yield batch._replace(episode_starts=torch.zeros_like(batch.episode_starts))

    buffer.get = get


def _with_starts_applied(batch: Any, sequences: int) -> Any:
    goes_on, states = 1 - batch.episode_starts.reshape(sequences, -1)[:, :1], batch.lstm_states
    zeroed = states._make(tuple(part * goes_on for part in state) for state in states)
    # sb3-contrib would fail on the integers of a MultiBinary action.
    return batch._replace(
        actions=batch.actions.float(), lstm_states=zeroed, episode_starts=torch.zeros_like(batch.episode_starts)
    )


def _run_in_groups(lstm: torch.nn.LSTM, lengths: torch.Tensor, inputs: torch.Tensor, state: Any) -> tuple[Any, Any]:
    """The outputs of the real steps. The loss leaves out the padding, and an update reads no last state."""
    steps, groups = len(inputs), min(len(inputs) * len(lengths) // GROUP_STEPS, MAX_GROUPS)
    if groups < 2:
        return torch.nn.LSTM.forward(lstm, inputs, state)
    order, outputs = lengths.argsort(stable=True), []
    for group in order.chunk(groups):
        longest = int(lengths[group].max())
        output, _ = torch.nn.LSTM.forward(lstm, inputs[:longest, group], (state[0][:, group], state[1][:, group]))
        outputs.append(torch.nn.functional.pad(output, (0, 0, 0, 0, 0, steps - longest)))
    return torch.cat(outputs, 1)[:, order.argsort()], None
