"""Proximal policy optimisation: our policy plays a game, and both learn from what happened."""

import numpy as np
import torch
import torch.nn.functional as F

from minitensor import Tensor, TinyJit, nn
from test.common import close, normal
from test.ported.twins import as_twins, train_both

STEPS, GAMES = 8, 16


class Agent:
    def __init__(self):
        self.body = [nn.Linear(3, 16), Tensor.tanh, nn.Linear(16, 16), Tensor.tanh]
        self.actor, self.critic = nn.Linear(16, 3), nn.Linear(16, 1)

    def __call__(self, state):
        h = state.sequential(self.body)
        return self.actor(h).log_softmax(dim=-1), self.critic(h).squeeze(-1)


class Twin(torch.nn.Module):
    def __init__(self):
        super().__init__()
        Linear, Tanh = torch.nn.Linear, torch.nn.Tanh
        self.body = torch.nn.Sequential(Linear(3, 16), Tanh(), Linear(16, 16), Tanh())
        self.actor, self.critic = Linear(16, 3), Linear(16, 1)

    def forward(self, state):
        h = self.body(state)
        return torch.distributions.Categorical(logits=self.actor(h)), self.critic(h).squeeze(-1)


def our_loss(agent, states, actions, old_logs, advantages, returns):
    logs, values = agent(states)
    ratio = (logs.gather(1, actions.unsqueeze(1)).squeeze(1) - old_logs).exp()
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    gain = Tensor.minimum(ratio * advantages, Tensor.clamp(ratio, min=0.8, max=1.2) * advantages)
    entropy = -(logs.exp() * logs).sum(dim=-1)
    return -gain.mean() + 0.5 * values.mse_loss(returns) - 0.01 * entropy.mean()


def their_loss(agent, states, actions, old_logs, advantages, returns):
    policy, values = agent(states)
    ratio = (policy.log_prob(actions) - old_logs).exp()
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    gain = torch.min(ratio * advantages, torch.clamp(ratio, min=0.8, max=1.2) * advantages)
    return -gain.mean() + 0.5 * F.mse_loss(values, returns) - 0.01 * policy.entropy().mean()


def played(agent):
    """The reward is the entry of the state that the action picks. Buffers fill step by step."""

    @TinyJit
    def act(state):
        logs, value = agent(state)
        action = logs.exp().multinomial(1)
        return action.squeeze(1), logs.gather(1, action).squeeze(1), value

    states = Tensor(normal(STEPS, GAMES, 3))
    actions = Tensor.zeros((STEPS, GAMES)).long()
    logs, values, advantages = (Tensor.zeros((STEPS, GAMES)) for _ in range(3))
    dones = Tensor.randint(0, 5, (STEPS, GAMES)) == 0
    for t in range(STEPS):
        actions[t], logs[t], values[t] = act(states[t])
    rewards, following, running = states.gather(2, actions[..., None])[..., 0], 0, 0
    for t in reversed(range(STEPS)):
        goes_on = 1.0 - dones[t].float()
        surprise = rewards[t] + 0.9 * following * goes_on - values[t]
        advantages[t] = running = surprise + 0.9 * 0.95 * goes_on * running
        following = values[t]
    close(advantages[-1], (rewards - values)[-1])
    return [
        x.flatten(0, 1).numpy() for x in (states, actions, logs, advantages, advantages + values)
    ]


def test_it_follows_its_twin():
    models = as_twins(Agent(), Twin)
    experience = played(models[0])
    assert set(experience[1]) == {0, 1, 2}
    halves = [[x[half] for x in experience] for half in (np.s_[::2], np.s_[1::2])]
    batches = [*halves * 8, halves[0]]
    train_both(models, (our_loss, their_loss), "Adam", batches, 0.5, lr=0.01, eps=1e-5)
