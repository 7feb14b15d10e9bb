"""The support chat: a Pydantic AI agent that looks an order up, and asks before it refunds.

Start with `workflows`. The agent is in `agent`, and `script` stands in for a language model.
"""
