"""Mean log-probability error against transformers in float32: ours, and transformers' in bfloat16.

The text is prose from the Python language reference, which every Python carries.
Run it as `python -m benchmarks.accuracy MODEL`.
"""

import argparse

from tests.oracle import mean_errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=2048)
    args = parser.parse_args()
    for name, error in mean_errors(args.model, args.tokens).items():
        print(f"{name}: {error:.5f}")


if __name__ == "__main__":
    main()
