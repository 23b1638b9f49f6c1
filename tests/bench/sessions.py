"""Ten questions about a 200 MB CSV in one session, against loading it again.

python -m bench.sessions PYTHON

PYTHON is an interpreter that has pandas.
"""

import random
import statistics
import sys

from bench.common import print_table, throwaway_box, timed

LOAD = "import pandas as pd; orders = pd.read_csv('orders.csv', dtype={'city': 'category'})"
QUESTIONS = [
    "len(orders)",
    "orders.dtypes",
    "orders.price.mean()",
    "orders.quantity.sum()",
    "orders.city.value_counts().head()",
    "(orders.price > 900).sum()",
    "orders.loc[orders.price.idxmax()]",
    "(orders.price * orders.quantity).sum()",
    "orders.groupby('city', observed=True).price.mean().head()",
    "orders[orders.customer == 4711].head()",
]


def write_orders(path, size):
    chance = random.Random(1)
    with open(path, "w") as file:
        written = file.write("id,customer,city,price,quantity,day,note\n")
        while written < size:
            numbers = f"{written},{chance.randrange(99_999)},city-{chance.randrange(200)}"
            day = f"2024-{chance.randint(1, 12):02}-{chance.randint(1, 28):02}"
            written += file.write(
                f"{numbers},{chance.uniform(1, 999):.2f},{chance.randint(1, 9)},{day},order {chance.getrandbits(96):x}\n"
            )


def main(python):
    with throwaway_box() as box:
        box.configure({"python.interpreter": python})
        write_orders(box.project / "orders.csv", 200_000_000)
        wire = box.bridge()

        def took(code, **more):
            arguments = {"language": "python", "code": code, **more}
            milliseconds, reply = timed(wire.request, "tools/call", {"name": "ctx_execute", "arguments": arguments})
            assert not reply["result"]["isError"], reply
            return milliseconds

        took(LOAD, session="orders")
        again = statistics.median(took(LOAD) for _ in range(3))
        times = {question: took(f"print({question})", session="orders") for question in QUESTIONS}
    rows = [[question, spent, f"1/{again / spent:.0f}"] for question, spent in times.items()]
    print_table(["Call", "ms", "Share of loading"], [["Loading it again", again, "1"], *rows])
    assert max(times.values()) * 20 <= again


if __name__ == "__main__":
    main(*sys.argv[1:])
