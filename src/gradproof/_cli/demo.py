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
            found = scene.succeeded(report)
            missed += not found
            print("" if found else "\nThis is not what was planted.\n")
        print(
            f"{missed} of {len(SCENES)} scenes went wrong." if missed else "Each planted bug was found, in its place."
        )
        raise typer.Exit(1 if missed else 0)
