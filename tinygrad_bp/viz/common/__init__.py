"""What the tools in `viz` have in common: facts about a recorded graph, and ways to print them."""
