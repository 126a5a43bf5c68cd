"""The traced updates of DQN, SAC, TD3 and DDPG."""

import statistics
from collections.abc import Iterator
from typing import Any

import torch
from stable_baselines3.common.utils import polyak_update

from .tracing import sampled_as_arrays
from .updater import TracedUpdater


class _QUpdater(TracedUpdater):
    """What the twins that learn from a replay buffer share."""

    def train_traced(self, gradient_steps: int, batch_size: int = 100) -> None:
        model = self.model
        self.internals.update_learning_rate(self.optimizers())
        buffer = model.replay_buffer
        with sampled_as_arrays(buffer):
            batches = (buffer.sample(batch_size, env=model.get_vec_normalize_env()) for _ in range(gradient_steps))
            means = self._train_on(batches)
        model.logger.record("train/n_updates", self.internals.updates, exclude="tensorboard")
        for name, values in means.items():
            if values:
                model.logger.record(f"train/{name}", statistics.fmean(values))

    def _train_on(self, batches: Iterator[Any]) -> dict[str, list[float]]:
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


class DQNUpdater(_QUpdater):
    """The twin of `DQN.train`."""

    def _train_on(self, batches: Iterator[Any]) -> dict[str, list[float]]:
        model = self.model
        losses = []
        for batch in batches:
            self.internals.updates += 1
            losses.append(self.tracer.run(self._update, batch, (model.gamma, model.max_grad_norm))[0])
        return {"loss": losses}

    def _update(self, batch: Any, numbers: Any) -> list[torch.Tensor]:
        model = self.model
        gamma, max_norm = numbers
        with torch.no_grad():
            target = _target(batch, gamma, model.q_net_target(batch.next_observations).amax(1, keepdim=True))
        chosen = model.q_net(batch.observations).gather(1, batch.actions.long())
        # The Huber loss, in operators that replay without torch. Its gradient is the clipped error.
        error = chosen - target
        slope = error.detach().clamp(-1, 1)
        loss = (slope * (error - 0.5 * slope)).mean()
        return [loss, self.tracer.descend(0, loss, max_norm)]


class SACUpdater(_QUpdater):
    """The twin of `SAC.train`."""

    def optimizers(self) -> list[torch.optim.Optimizer]:
        model = self.model
        return [model.actor.optimizer, model.critic.optimizer, *filter(None, [model.ent_coef_optimizer])]

    def _train_on(self, batches: Iterator[Any]) -> dict[str, list[float]]:
        model = self.model
        results, numbers = [], (model.gamma, float(model.target_entropy))
        for index, batch in enumerate(batches):
            self.internals.updates += 1
            results.append(self.tracer.run(self._update, batch, numbers).tolist())
            if index % model.target_update_interval == 0:
                self.tracer.run(self._follow, None, (model.tau,))
        names = ("ent_coef", "actor_loss", "critic_loss", "ent_coef_loss")[: 4 if model.ent_coef_optimizer else 3]
        return {name: [result[at] for result in results] for at, name in enumerate(names)}

    def _update(self, batch: Any, numbers: Any) -> list[torch.Tensor]:
        model = self.model
        gamma, target_entropy = numbers
        if model.use_sde:
            model.actor.reset_noise()
        actions, log_probs = model.actor.action_log_prob(batch.observations)
        if model.log_ent_coef is None:
            weight = weight_loss = model.ent_coef_tensor
        else:
            weight = model.log_ent_coef.detach().exp()
            weight_loss = -(model.log_ent_coef * (log_probs.detach() + target_entropy)).mean()
            self.tracer.descend(2, weight_loss)

        with torch.no_grad():
            next_actions, next_log_probs = model.actor.action_log_prob(batch.next_observations)
            next_value = _least(model.critic_target(batch.next_observations, next_actions))
            target = _target(batch, gamma, next_value - weight * next_log_probs[:, None])
        critic_loss = 0.5 * _squared_errors(model.critic(batch.observations, batch.actions), target)
        self.tracer.descend(1, critic_loss)

        with self.tracer.optimizers[1].frozen():
            actor_loss = (weight * log_probs[:, None] - _least(model.critic(batch.observations, actions))).mean()
        return [weight, actor_loss, critic_loss, weight_loss, self.tracer.descend(0, actor_loss)]

    def _follow(self, _: None, numbers: Any) -> list[torch.Tensor]:
        model = self.model
        _blend(model.critic, model.critic_target, *numbers)
        polyak_update(model.batch_norm_stats, model.batch_norm_stats_target, 1.0)
        return []


class TD3Updater(_QUpdater):
    """The twin of `TD3.train`, which is DDPG's too."""

    def optimizers(self) -> list[torch.optim.Optimizer]:
        model = self.model
        return [model.actor.optimizer, model.critic.optimizer]

    def _train_on(self, batches: Iterator[Any]) -> dict[str, list[float]]:
        model = self.model
        actor_losses, critic_losses = [], []
        for batch in batches:
            self.internals.updates += 1
            numbers = (model.gamma, model.target_policy_noise, model.target_noise_clip)
            critic_losses.append(self.tracer.run(self._update_critic, batch, numbers)[0])
            if self.internals.updates % model.policy_delay == 0:
                actor_losses.append(self.tracer.run(self._update_actor, batch, (model.tau,))[0])
        return {"actor_loss": actor_losses, "critic_loss": critic_losses}

    def _update_critic(self, batch: Any, numbers: Any) -> list[torch.Tensor]:
        model = self.model
        gamma, spread, limit = numbers
        with torch.no_grad():
            noise = (torch.empty_like(batch.actions).normal_() * spread).clamp(-limit, limit)
            next_actions = (model.actor_target(batch.next_observations) + noise).clamp(-1, 1)
            target = _target(batch, gamma, _least(model.critic_target(batch.next_observations, next_actions)))
        loss = _squared_errors(model.critic(batch.observations, batch.actions), target)
        return [loss, self.tracer.descend(1, loss)]

    def _update_actor(self, batch: Any, numbers: Any) -> list[torch.Tensor]:
        model = self.model
        with self.tracer.optimizers[1].frozen():
            loss = -model.critic.q1_forward(batch.observations, model.actor(batch.observations)).mean()
        norm = self.tracer.descend(0, loss)
        _blend(model.critic, model.critic_target, *numbers)
        _blend(model.actor, model.actor_target, *numbers)
        polyak_update(model.critic_batch_norm_stats, model.critic_batch_norm_stats_target, 1.0)
        polyak_update(model.actor_batch_norm_stats, model.actor_batch_norm_stats_target, 1.0)
        return [loss, norm]


def _blend(source: torch.nn.Module, target: torch.nn.Module, tau: torch.Tensor) -> None:
    """SB3's `polyak_update`, with `tau` as an input of the graph and not a constant in it."""
    for new, old in zip(source.parameters(), target.parameters(), strict=True):
        old.data.mul_(1 - tau).add_(new.data * tau)
