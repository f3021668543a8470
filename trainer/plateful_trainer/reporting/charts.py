"""The colors and axis style that all charts share."""

from matplotlib.axes import Axes

PRIMARY_COLOR = "#1b6ca8"
REFERENCE_COLOR = "#bbbbbb"


def style_axes(axes: Axes) -> None:
    """Add a light grid to `axes` and hide its top and right spines."""
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
