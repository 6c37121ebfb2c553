"""Without an argument, run the demo: train 1000 networks on scikit-learn's handwritten digits."""

import argparse
import signal
import sys
import time

import vmapnets as vn


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m vmapnets", description=__doc__)
    parser.add_argument(
        "command",
        nargs="?",
        choices=["check"],
        help="compare the GPU engines with the CPU at length, and print what a bug report needs",
    )
    if parser.parse_args().command:
        from vmapnets._check.report import check

        try:
            sys.exit(check())
        except KeyboardInterrupt:  # The verdicts stay as they were.
            sys.exit(128 + signal.SIGINT)
    demo()


def demo() -> None:
    started = time.perf_counter()
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    X, y = load_digits(return_X_y=True)
    X, X_unseen, y, y_unseen = train_test_split(X, y, test_size=0.25, stratify=y, random_state=0)
    mlps = vn.grid(
        hidden=[(16,), (32,), (64,), (32, 16), (48, 32)],
        activation=["relu", "tanh"],
        dropout=[0.0, 0.2],
        lr=[1e-3, 2e-3, 5e-3, 1e-2, 2e-2],
        weight_decay=[0.0, 0.1],
        epochs=40,
        patience=5,
        seed=range(5),
    )
    print(f"Training {len(mlps)} networks on {len(X)} images of digits.", flush=True)
    study = vn.train(mlps, X, y, task="classification")
    shown = [
        "hidden",
        "activation",
        "dropout",
        "lr",
        "weight_decay",
        "val_log_loss",
        "val_accuracy",
    ]
    print(study.summary()[shown].head().to_string(index=False, float_format="{:.3g}".format))
    accuracy = (study.best().predict(X_unseen) == y_unseen).mean()
    print(f"The winner's accuracy on {len(X_unseen)} unseen rows: {accuracy:.1%}")
    print(f"Time: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    main()
