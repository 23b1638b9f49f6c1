"""The time of one decision, with 200 rules."""

from bench.common import median_and_p95, print_table, timed
from ctxboxd.policy.decide import Policy
from ctxboxd.policy.rules import RuleList

COMMANDS = [
    "git status",
    "cd app && NO_COLOR=1 npm test -- --run 2>&1 | tail -n 40",
    "find . -name '*.py' | xargs grep -c x",
]


def main():
    programs = ["git", "npm", "docker", "kubectl", "*"]
    denies = tuple(f"Bash({programs[n % 5]} verb{n} *)" for n in range(100))
    allows = (
        *(f"Bash(tool{n} *)" for n in range(95)),
        *(f"Bash({name} *)" for name in ("git", "npm", "tail", "find", "grep")),
    )
    policy = Policy([RuleList("file", "deny", denies), RuleList("file", "allow", allows)], ("/p",), "/h")
    rows = []
    for command in COMMANDS:
        times = [timed(policy.decide_script, "shell", command, "/p")[0] for _ in range(2000)]
        rows.append([f"`{command}`".replace("|", "\\|"), *(f"{value:.2f}" for value in median_and_p95(times))])
    print_table(["command", "median ms", "p95 ms"], rows)


if __name__ == "__main__":
    main()
