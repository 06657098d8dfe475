"""The tree backend, which runs each shared prefix once and resumes edited rows from the KV cache.

Terms used in this package:

- A *node* is one token of the prefix tree. Its index is also its KV cache slot, so no other slot mapping is needed.
  A prompt's last token is a *leaf*, and its earlier tokens are *inner nodes*.
- A *path* lists the nodes from the root down to one token. It is that token's block table, for a block size of 1.
- A *partition* is a run of lexicographically sorted prompts whose KV cache fits the budget. Each has a `PrefixTree`.
  A *prompt index* refers to `Prompts`, and a *tree index* to the prompts of one partition.
- A *capture* is the prefill: the unedited forward pass, which fills the KV cache and the residual stream buffers.
- A *row* of a `Batch` is one prompt with its edits. The tokens that all rows recompute are packed into one sequence,
  and a *token index* refers to that sequence. In `forward`, `attention` and `tiles`, a row is one packed token.
- *Scratch slots* follow the tree's slots in the KV cache. The running batch writes there, so the capture stays valid.

Reading order: `prefix_tree`, `partition`, `forward`, `tiles`, `attention`, `capture`, `recompute_plan`, `backend`,
`decoding`, `backward`.
"""
