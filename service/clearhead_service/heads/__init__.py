"""`clearhead heads`: rank attention heads by ablation loss through a running server, and select a set to prune."""
