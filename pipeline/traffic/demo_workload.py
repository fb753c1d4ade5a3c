"""The demo's traffic: six tasks that a small company might give a model, filled in at random."""

import random
import re
from typing import NamedTuple

from conf.errors import UserError
from pipeline.traffic.request_log import LoggedRequest

MAX_TOKENS = 72
MAX_ATTEMPTS = 100_000  # to find prompts that differ

TEMPLATES = [
    "Table {table}.\nWrite a SQL query that {query}, and explain it in one sentence.",
    "Write a Python function that takes {container} and returns {result}.",
    "You answer for an online shop. {name} writes: my {product} {problem}. Reply politely.",
    "{name} buys {number} {goods} at {price} dollars each and pays with {note} dollars."
    " How much change is due? Show the steps.",
    "Write a short email to {name} that moves the {meeting} to {day}, because {reason}.",
    "Explain {concept} to {audience} in a few sentences.",
]
# What can fill each slot of a template, separated by "|".
SLOTS = {
    "table": "orders(id, customer, amount, created_at)|invoices(id, client, amount, created_at)"
    "|payments(id, account, amount, created_at)|refunds(id, reason, amount, created_at)"
    "|bookings(id, guest, amount, created_at)|donations(id, donor, amount, created_at)"
    "|expenses(id, team, amount, created_at)|loans(id, branch, amount, created_at)",
    "query": "counts the rows|finds the largest amount|adds up the amounts for each month"
    "|lists the {number} newest rows|finds amounts above {note}|gives the average amount"
    "|deletes rows older than {number} days|finds duplicate amounts",
    "container": "a list of integers|a list of prices|a tuple of scores|a set of ages"
    "|a list of temperatures|a list of distances|a dictionary of counts",
    "result": "the largest value|the mean|the values above {number}|the second smallest value"
    "|the sum of the squares|the values in descending order|how many are negative|the median"
    "|the difference between the extremes",
    "name": "Amara|Ben|Chen|Dora|Emil|Farah|Goran|Hana|Ivo|Jun|Kofi|Lena|Mateo|Nia",
    "product": "kettle|backpack|desk lamp|keyboard|raincoat|blender|tent|phone case|watch|chair",
    "problem": "arrived broken|has not arrived after {number} days|is the wrong colour"
    "|was charged twice|stopped working|came without a manual|went to my old address",
    "number": "3|4|5|6|7|8|9|11|12|14",
    "goods": "notebooks|plants|tickets|mugs|loaves|candles|batteries|towels",
    "price": "2|3|4|5|6|7",
    "note": "100|120|150|200",
    "meeting": "budget review|design meeting|interview|team lunch|product demo|safety training",
    "day": "Monday|Tuesday morning|Wednesday|Thursday afternoon|Friday|next week",
    "reason": "the room is taken|a supplier is late|I am travelling|the report is not ready"
    "|two people are ill",
    "concept": "a database index|compound interest|two-factor authentication|a firewall|inflation"
    "|version control|a cache|cash flow|encryption|a load balancer|depreciation|a unit test"
    "|a backup|an API",
    "audience": "a new colleague|a child|a shop owner|a student|a manager|a customer",
}


class Workload(NamedTuple):
    train: list[LoggedRequest]
    eval: list[LoggedRequest]


def demo_workload(num_train: int, num_eval: int) -> Workload:
    """Make requests to learn from and requests to time. No prompt occurs twice."""
    rng = random.Random(0)
    prompts: dict[str, None] = {}  # an ordered set
    attempt = 0
    while len(prompts) < num_train + num_eval:
        if attempt > MAX_ATTEMPTS:
            raise UserError(f"the demo has only {len(prompts)} different prompts; lower limit")
        prompts[_fill(TEMPLATES[attempt % len(TEMPLATES)], rng)] = None
        attempt += 1
    requests = []
    for number, prompt in enumerate(prompts, 1):
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": MAX_TOKENS}
        requests.append(LoggedRequest(f"request {number}", body))
    return Workload(train=requests[num_eval:], eval=requests[:num_eval])


def _fill(template: str, rng: random.Random) -> str:
    """Fill each slot at random. What fills one may have slots of its own."""

    def choose(slot: re.Match[str]) -> str:
        return _fill(rng.choice(SLOTS[slot[1]].split("|")), rng)

    return re.sub(r"{(\w+)}", choose, template)
