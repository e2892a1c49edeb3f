"""`tokenbooth completion`."""

import click
from click.shell_completion import get_completion_class

from appliance.cli.common import Invocation, with_invocation


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@with_invocation
def completion(invocation: Invocation, shell: str) -> None:
    """Print a shell's completion script, for commands and options.

    \b
    Examples:
      tokenbooth completion bash | sudo tee /etc/bash_completion.d/tokenbooth
      tokenbooth completion zsh > "${fpath[1]}/_tokenbooth"
      tokenbooth completion fish > ~/.config/fish/completions/tokenbooth.fish
    """
    completer, root = get_completion_class(shell), click.get_current_context().find_root().command
    assert completer is not None
    script = completer(root, {}, "tokenbooth", "_TOKENBOOTH_COMPLETE").source()
    invocation.show({"shell": shell, "script": script}, lambda: script)
