"""Real workers run a mix of every feature under faults, and a ledger shows what they did.

python -m tests.faults --workflows 100000 --faults 200
"""
