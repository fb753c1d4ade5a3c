"""Distils drafters from the traces of served requests, and decides which to promote.

trainer.py has the loop, worker.py the train step, and recipes/ each kind of drafter's loss.
evaluation.py measures a candidate, and release/ gates, deploys and rolls back versions.
"""
