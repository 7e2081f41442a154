"""Image and video diffusion with diffusers' pipelines."""
