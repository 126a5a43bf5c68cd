"""The traced updates of PPO and A2C."""

from typing import Any

import numpy as np
import torch
from stable_baselines3.common.utils import explained_variance

from ...workers.internals.sb3_internals import AlgorithmInternals
from .assessment import evaluate
from .tracing import sampled_as_arrays
from .updater import TracedUpdater

_MEANS = ("entropy_loss", "policy_gradient_loss", "value_loss", "clip_fraction")
# The places of two more figures in what PPO's `_gradient` returns.
_DIVERGENCE, _LOSS = 4, 5


def _standardised(advantages: torch.Tensor) -> torch.Tensor:
    return (advantages - advantages.mean()) / (advantages.std() + 1e-8)


def _record(model: Any, figures: dict[str, float]) -> None:
    buffer = model.rollout_buffer
    figures["explained_variance"] = explained_variance(buffer.values.flatten(), buffer.returns.flatten())
    if hasattr(model.policy, "log_std"):
        figures["std"] = model.policy.log_std.exp().mean().item()
    for name, value in figures.items():
        model.logger.record(f"train/{name}", value)
    model.logger.record("train/n_updates", AlgorithmInternals(model).updates, exclude="tensorboard")


class A2CUpdater(TracedUpdater):
    """The twin of `A2C.train`."""

    def train_traced(self) -> None:
        model = self.model
        self.internals.update_learning_rate(model.policy.optimizer)
        with sampled_as_arrays(model.rollout_buffer):
            (batch,) = model.rollout_buffer.get()
        numbers = (model.ent_coef, model.vf_coef, model.max_grad_norm)
        results = self.tracer.run(self._update, batch, numbers, model.normalize_advantage).tolist()
        self.internals.updates += 1
        _record(model, dict(zip(("entropy_loss", "policy_loss", "value_loss"), results, strict=False)))

    def _update(self, batch: Any, numbers: Any, normalises: bool) -> list[torch.Tensor]:
        model = self.model
        entropy_weight, value_weight, max_norm = numbers
        values, log_probs, entropy = evaluate(model, batch.observations, batch.actions)
        policy_loss = -((_standardised(batch.advantages) if normalises else batch.advantages) * log_probs).mean()
        value_loss, entropy_loss = (batch.returns - values).square().mean(), -entropy.mean()
        loss = policy_loss + entropy_weight * entropy_loss + value_weight * value_loss
        return [entropy_loss, policy_loss, value_loss, self.tracer.descend(0, loss, max_norm)]


class PPOUpdater(TracedUpdater):
    """The twin of `PPO.train`."""

    def train_traced(self) -> None:
        model = self.model
        self.internals.update_learning_rate(model.policy.optimizer)
        clip = model.clip_range(self.internals.progress_remaining)
        clip_values = model.clip_range_vf and model.clip_range_vf(self.internals.progress_remaining)
        numbers = (clip, clip_values or 0, model.ent_coef, model.vf_coef, model.max_grad_norm)
        flags = (model.normalize_advantage, clip_values is not None)

        results, last_epoch, diverged = [], 0, False
        with sampled_as_arrays(model.rollout_buffer):
            for _ in range(model.n_epochs):
                last_epoch = len(results)
                for batch in model.rollout_buffer.get(model.batch_size):
                    results.append(self.tracer.run(self._gradient, batch, numbers, *flags).tolist())
                    if diverged := model.target_kl is not None and results[-1][_DIVERGENCE] > 1.5 * model.target_kl:
                        break
                    self.tracer.run(self._step)
                self.internals.updates += 1
                if diverged:
                    break

        table = np.array(results)
        figures = dict(zip(_MEANS, table.mean(0).tolist(), strict=False))
        figures |= {"approx_kl": table[last_epoch:, _DIVERGENCE].mean(), "loss": table[-1, _LOSS], "clip_range": clip}
        _record(model, figures if clip_values is None else figures | {"clip_range_vf": clip_values})

    def _gradient(self, batch: Any, numbers: Any, normalises: bool, clips_values: bool) -> list[torch.Tensor]:
        model = self.model
        clip, clip_values, entropy_weight, value_weight, max_norm = numbers
        values, log_probs, entropy = evaluate(model, batch.observations, batch.actions)
        advantages = _standardised(batch.advantages) if normalises and len(values) > 1 else batch.advantages
        log_ratio = log_probs - batch.old_log_prob
        ratio = log_ratio.exp()

        # min(r * A, clip(r) * A), written with a mask because its gradient then takes a third of the operators.
        plain, clipped = advantages * ratio, advantages * ratio.detach().clamp(1 - clip, 1 + clip)
        is_plain = (plain <= clipped).float()
        policy_loss = -(plain * is_plain + clipped * (1 - is_plain)).mean()
        if clips_values:
            values = batch.old_values + (values - batch.old_values).clamp(-clip_values, clip_values)
        value_loss = (batch.returns - values).square().mean()
        entropy_loss = -entropy.mean()
        loss = policy_loss + entropy_weight * entropy_loss + value_weight * value_loss

        norm = self.tracer.optimizers[0].differentiate(loss, max_norm)
        clip_fraction, divergence = ((ratio - 1).abs() > clip).float().mean(), (ratio - 1 - log_ratio).mean()
        return [entropy_loss, policy_loss, value_loss, clip_fraction, divergence, loss, norm]

    def _step(self, *_: Any) -> list[torch.Tensor]:
        self.tracer.optimizers[0].apply()
        return []
