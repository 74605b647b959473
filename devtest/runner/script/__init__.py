"""What only ``python test_foo.py`` needs: its early hooks, and a run without workers."""
