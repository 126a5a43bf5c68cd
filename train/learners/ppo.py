"""PPO and A2C. The traced update follows SB3's `PPO.train` step by step, and is tested against it."""

from typing import Any

import numpy as np
import torch
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.utils import explained_variance

from .on_policy import OnPolicyLearner
from .tracing import Traced, sampled_as_arrays

_MEANS = ("entropy_loss", "policy_gradient_loss", "value_loss", "clip_fraction")


class A2CLearner(OnPolicyLearner, A2C):
    pass


class PPOLearner(Traced, OnPolicyLearner, PPO):
    clip_range: Any
    clip_range_vf: Any

    def train(self) -> None:
        tracer = self.current_tracer()
        if not tracer:
            return super().train()
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        clip = self.clip_range(self._current_progress_remaining)
        clip_values = self.clip_range_vf and self.clip_range_vf(self._current_progress_remaining)
        numbers = (clip, clip_values or 0, self.ent_coef, self.vf_coef, self.max_grad_norm)
        flags = (self.normalize_advantage, clip_values is not None)

        results, last_epoch, diverged = [], 0, False
        with sampled_as_arrays(self.rollout_buffer):
            for _ in range(self.n_epochs):
                last_epoch = len(results)
                for batch in self.rollout_buffer.get(self.batch_size):
                    results.append(tracer.run(self._gradient, batch, numbers, *flags))
                    if diverged := self.target_kl is not None and results[-1][4] > 1.5 * self.target_kl:
                        break
                    tracer.adams[0].advance()
                    tracer.run(self._step, None, ())
                self._n_updates += 1
                if diverged:
                    break

        table, buffer, record = np.array(results), self.rollout_buffer, self.logger.record
        for name, mean in zip(_MEANS, table.mean(0).tolist(), strict=False):
            record(f"train/{name}", mean)
        record("train/approx_kl", table[last_epoch:, 4].mean())
        record("train/loss", table[-1, 5])
        record("train/explained_variance", explained_variance(buffer.values.flatten(), buffer.returns.flatten()))
        if hasattr(self.policy, "log_std"):
            record("train/std", self.policy.log_std.exp().mean().item())
        record("train/n_updates", self._n_updates, exclude="tensorboard")
        record("train/clip_range", clip)
        if clip_values is not None:
            record("train/clip_range_vf", clip_values)
        return None

    def _gradient(self, batch: Any, numbers: Any, normalises: bool, clips_values: bool) -> list[torch.Tensor]:
        assert self.tracer
        clip, clip_values, entropy_weight, value_weight, max_norm = numbers
        values, log_probs, entropy = self.evaluate(batch.observations, batch.actions)
        advantages = batch.advantages
        if normalises and len(advantages) > 1:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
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

        norm = self.tracer.adams[0].differentiate(loss, max_norm)
        clip_fraction, divergence = ((ratio - 1).abs() > clip).float().mean(), (ratio - 1 - log_ratio).mean()
        return [entropy_loss, policy_loss, value_loss, clip_fraction, divergence, loss, norm]

    def _step(self, *_: Any) -> list[torch.Tensor]:
        assert self.tracer
        self.tracer.adams[0].apply()
        return []
