"""DQN, SAC, TD3 and DDPG. Each traced update follows SB3's `train` step by step, and is tested against it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from stable_baselines3 import DDPG, DQN, SAC, TD3
from stable_baselines3.common.utils import polyak_update

from .off_policy import OffPolicyLearner
from .tracing import Tracer, sampled_as_arrays


class _QLearner(OffPolicyLearner):
    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        tracer = self.current_tracer()
        if not tracer:
            return super().train(gradient_steps, batch_size)
        assert self.replay_buffer
        if not self.policy.training:
            self.policy.set_training_mode(True)
        self._update_learning_rate(self.optimizers())
        buffer = self.replay_buffer
        with sampled_as_arrays(buffer):
            batches = (buffer.sample(batch_size, env=self._vec_normalize_env) for _ in range(gradient_steps))
            means = self._train_on(batches, tracer)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, values in means.items():
            if values:
                self.logger.record(f"train/{name}", float(np.mean(values)))
        return None

    def _train_on(self, batches: Iterator[Any], tracer: Tracer) -> dict[str, list[float]]:
        raise NotImplementedError


def _target(batch: Any, gamma: torch.Tensor, next_value: torch.Tensor) -> torch.Tensor:
    return batch.rewards + (1 - batch.dones) * (gamma if batch.discounts is None else batch.discounts) * next_value


def _least(values: tuple[torch.Tensor, ...]) -> torch.Tensor:
    least, *others = values
    for other in others:
        least = torch.minimum(least, other)
    return least


def _squared_errors(values: tuple[torch.Tensor, ...], target: torch.Tensor) -> Any:
    return sum((value - target).square().mean() for value in values)


class DQNLearner(_QLearner, DQN):
    def random_chance(self, steps_ahead: int) -> float:
        if not steps_ahead:
            return self.exploration_rate
        return self.exploration_schedule(1 - (self.num_timesteps + steps_ahead) / self._total_timesteps)

    def _train_on(self, batches: Iterator[Any], tracer: Tracer) -> dict[str, list[float]]:
        losses = []
        for batch in batches:
            self._n_updates += 1
            losses.append(tracer.run(self._update, batch, (self.gamma, self.max_grad_norm))[0])
        return {"loss": losses}

    def _update(self, batch: Any, numbers: Any) -> list[torch.Tensor]:
        assert self.tracer
        gamma, max_norm = numbers
        with torch.no_grad():
            target = _target(batch, gamma, self.q_net_target(batch.next_observations).amax(1, keepdim=True))
        chosen = self.q_net(batch.observations).gather(1, batch.actions.long())
        loss = torch.nn.functional.smooth_l1_loss(chosen, target)
        return [loss, self.tracer.descend(0, loss, max_norm)]


class SACLearner(_QLearner, SAC):
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [self.actor.optimizer, self.critic.optimizer, *filter(None, [self.ent_coef_optimizer])]

    def _train_on(self, batches: Iterator[Any], tracer: Tracer) -> dict[str, list[float]]:
        results, numbers = [], (self.gamma, float(self.target_entropy))
        for index, batch in enumerate(batches):
            self._n_updates += 1
            results.append(tracer.run(self._update, batch, numbers).tolist())
            if index % self.target_update_interval == 0:
                tracer.run(self._follow, None, (self.tau,))
        names = ("ent_coef", "actor_loss", "critic_loss", "ent_coef_loss")[: 4 if self.ent_coef_optimizer else 3]
        return {name: [result[at] for result in results] for at, name in enumerate(names)}

    def _update(self, batch: Any, numbers: Any) -> list[torch.Tensor]:
        assert self.tracer
        gamma, target_entropy = numbers
        if self.use_sde:
            self.actor.reset_noise()
        actions, log_probs = self.actor.action_log_prob(batch.observations)
        if self.log_ent_coef is None:
            weight = weight_loss = self.ent_coef_tensor
        else:
            weight = self.log_ent_coef.detach().exp()
            weight_loss = -(self.log_ent_coef * (log_probs.detach() + target_entropy)).mean()
            self.tracer.descend(2, weight_loss)

        with torch.no_grad():
            next_actions, next_log_probs = self.actor.action_log_prob(batch.next_observations)
            next_value = _least(self.critic_target(batch.next_observations, next_actions))
            target = _target(batch, gamma, next_value - weight * next_log_probs[:, None])
        critic_loss = 0.5 * _squared_errors(self.critic(batch.observations, batch.actions), target)
        self.tracer.descend(1, critic_loss)

        with self.tracer.optimizers[1].frozen():
            actor_loss = (weight * log_probs[:, None] - _least(self.critic(batch.observations, actions))).mean()
        return [weight, actor_loss, critic_loss, weight_loss, self.tracer.descend(0, actor_loss)]

    def _follow(self, _: None, numbers: Any) -> list[torch.Tensor]:
        _blend(self.critic, self.critic_target, *numbers)
        polyak_update(self.batch_norm_stats, self.batch_norm_stats_target, 1.0)
        return []


class TD3Learner(_QLearner, TD3):
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [self.actor.optimizer, self.critic.optimizer]

    def _train_on(self, batches: Iterator[Any], tracer: Tracer) -> dict[str, list[float]]:
        actor_losses, critic_losses = [], []
        for batch in batches:
            self._n_updates += 1
            numbers = (self.gamma, self.target_policy_noise, self.target_noise_clip)
            critic_losses.append(tracer.run(self._update_critic, batch, numbers)[0])
            if self._n_updates % self.policy_delay == 0:
                actor_losses.append(tracer.run(self._update_actor, batch, (self.tau,))[0])
        return {"actor_loss": actor_losses, "critic_loss": critic_losses}

    def _update_critic(self, batch: Any, numbers: Any) -> list[torch.Tensor]:
        assert self.tracer
        gamma, spread, limit = numbers
        with torch.no_grad():
            noise = (torch.empty_like(batch.actions).normal_() * spread).clamp(-limit, limit)
            next_actions = (self.actor_target(batch.next_observations) + noise).clamp(-1, 1)
            target = _target(batch, gamma, _least(self.critic_target(batch.next_observations, next_actions)))
        loss = _squared_errors(self.critic(batch.observations, batch.actions), target)
        return [loss, self.tracer.descend(1, loss)]

    def _update_actor(self, batch: Any, numbers: Any) -> list[torch.Tensor]:
        assert self.tracer
        with self.tracer.optimizers[1].frozen():
            loss = -self.critic.q1_forward(batch.observations, self.actor(batch.observations)).mean()
        norm = self.tracer.descend(0, loss)
        _blend(self.critic, self.critic_target, *numbers)
        _blend(self.actor, self.actor_target, *numbers)
        polyak_update(self.critic_batch_norm_stats, self.critic_batch_norm_stats_target, 1.0)
        polyak_update(self.actor_batch_norm_stats, self.actor_batch_norm_stats_target, 1.0)
        return [loss, norm]


class DDPGLearner(TD3Learner, DDPG):
    pass


def _blend(source: torch.nn.Module, target: torch.nn.Module, tau: torch.Tensor) -> None:
    """SB3's `polyak_update`, with `tau` as an input of the graph and not a constant in it."""
    for new, old in zip(source.parameters(), target.parameters(), strict=True):
        old.data.mul_(1 - tau).add_(new.data * tau)
