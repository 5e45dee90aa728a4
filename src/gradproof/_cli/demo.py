"""`gradproof demo`."""

import typer

from gradproof._cli import output


def command() -> None:
    """Run the real checks on small models with planted bugs, and show what they find."""
    with output.clear_errors():
        from gradproof._demo import SCENES

        missed = 0
        for number, scene in enumerate(SCENES, 1):
            print(f"[{number}/{len(SCENES)}] {scene.story}\n", flush=True)
            with output.working():
                report = scene.run()
            output.show(report)
            if not scene.succeeded(report):
                missed += 1
                print("\nThis is not what was planted.")
            print()
        if missed:
            print(f"{missed} of {len(SCENES)} scenes went wrong.")
            raise typer.Exit(1)
        print("Each planted bug was found, in its place.")
