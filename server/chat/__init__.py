"""Messages into a prompt, and a reply into reasoning, text and tool calls. It knows no HTTP."""
