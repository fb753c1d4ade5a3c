"""The demo's traffic: six jobs that a small company might give a model, filled in at random."""

import random
import re
from itertools import count

from conf.errors import UserError
from pipeline.traffic.request_log import LoggedRequest

MAX_TOKENS = 72

TASKS = [
    "Table {table}.\nWrite a SQL query that {query}, and explain it in one sentence.",
    "Write a Python function that takes {container} and returns {result}.",
    "You answer for an online shop. {name} writes: my {product} {problem}. Reply politely.",
    "{name} buys {number} {goods} at {price} dollars each and pays with {note} dollars."
    " How much change is due? Show the steps.",
    "Write a short email to {name} that moves the {meeting} to {day}, because {reason}.",
    "Explain {concept} to {audience} in a few sentences.",
]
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


def _fill(text: str, rng: random.Random) -> str:
    return re.sub(r"{(\w+)}", lambda slot: _fill(rng.choice(SLOTS[slot[1]].split("|")), rng), text)


def demo_workload(lessons: int, exam: int) -> tuple[list[LoggedRequest], list[LoggedRequest]]:
    """Requests to learn from and requests to time. No prompt occurs twice."""
    rng, prompts = random.Random(0), dict[str, None]()
    for attempt in count():
        if len(prompts) == lessons + exam:
            break
        if attempt > 100_000:
            raise UserError(f"the demo has only {len(prompts)} different prompts; lower limit")
        prompts[_fill(TASKS[attempt % len(TASKS)], rng)] = None
    requests = [
        LoggedRequest(
            f"request {i}", {"messages": [{"role": "user", "content": p}], "max_tokens": MAX_TOKENS}
        )
        for i, p in enumerate(prompts, 1)
    ]
    return requests[exam:], requests[:exam]
