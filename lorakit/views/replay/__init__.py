"""The replay of one step: its `events`, the `scene` that they make, and a `player` or a `still` of that."""
