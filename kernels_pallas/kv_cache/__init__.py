"""Everything that writes to the KV cache: RoPE with the store of new keys and values, and moves of KV slots."""
