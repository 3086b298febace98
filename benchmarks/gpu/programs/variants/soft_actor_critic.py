"""The changes to try on `frameworks/soft_actor_critic.py`."""

from benchmarks.gpu.programs.edits import GRAPHED, before_the_loop
from benchmarks.gpu.variant_runs import Plan, Variant

VARIANTS = {
    # The library's `train` reads four values in each update, so its user has to write the update anew.
    "launch_bound": Variant(
        before_the_loop(f"""{GRAPHED}
import torch
from stable_baselines3.common.utils import polyak_update
torch.distributions.Distribution.set_default_validate_args(False)
for optimizer in agent.ent_coef_optimizer, agent.critic.optimizer, agent.actor.optimizer:
    optimizer.param_groups[0]["capturable"] = clock.DEVICE == "cuda"
def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
def smallest(values):
    return torch.cat(values, dim=1).min(dim=1, keepdim=True).values
@graphed
def update(states, actions, next_states, ends, rewards):
    chosen, log_prob = agent.actor.action_log_prob(states)
    log_prob, temperature = log_prob[:, None], agent.log_ent_coef.detach().exp()
    descend(agent.ent_coef_optimizer, -(agent.log_ent_coef * (log_prob + agent.target_entropy).detach()).mean())
    with torch.no_grad():
        next_chosen, next_log_prob = agent.actor.action_log_prob(next_states)
        future = smallest(agent.critic_target(next_states, next_chosen)) - temperature * next_log_prob[:, None]
        wanted = rewards + (1 - ends) * agent.gamma * future
    errors = [torch.nn.functional.mse_loss(value, wanted) for value in agent.critic(states, actions)]
    descend(agent.critic.optimizer, sum(errors) / 2)
    descend(agent.actor.optimizer, (temperature * log_prob - smallest(agent.critic(states, chosen))).mean())
    polyak_update(agent.critic.parameters(), agent.critic_target.parameters(), agent.tau)
def train(gradient_steps, batch_size):
    for _ in range(gradient_steps):
        update(*agent.replay_buffer.sample(batch_size)[:5])
agent.train = train""")
    ),
    "batch_size": Variant({"batch_size=256": "batch_size=2048"}, says="8 times as large", work=8),
    "unfused_optimizer": Variant(
        before_the_loop("""
for owner, name in (agent, "ent_coef_optimizer"), (agent.critic, "optimizer"), (agent.actor, "optimizer"):
    unfused = getattr(owner, name)
    setattr(owner, name, type(unfused)(unfused.param_groups[0]["params"], lr=agent.learning_rate, fused=True))""")
    ),
}

PLANS = {"soft_actor_critic": Plan(VARIANTS, turns=9, steps=10, gigabytes=4)}
