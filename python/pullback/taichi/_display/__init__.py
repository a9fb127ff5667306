"""`ti.GUI`, and images, films and meshes in files. It knows fields only by their `to_numpy`."""
