"""Cut an image into the tiles that the projector was trained on."""

from dataclasses import dataclass

GRIDS = ((1, 1), (1, 2), (2, 1), (2, 2), (1, 3), (3, 1), (2, 3), (3, 2), (3, 3))  # rows, columns
LONGEST_GRID_SIDE = 3
RATIO_TOLERANCE = 0.1


@dataclass(frozen=True)
class Tile:
    box: tuple[int, int, int, int]
    centre: tuple[float, float]  # as shares of the image's width and height
    row: int = 0
    column: int = 0
    rows: int = 1
    columns: int = 1
    is_global: bool = False

    @property
    def position(self) -> list[float]:
        down = self.row / max(1, self.rows - 1)
        across = self.column / max(1, self.columns - 1)
        return [*self.centre, down, across, self.rows, self.columns, float(self.is_global)]

    @property
    def raw_position(self) -> list[float]:
        return [*self.centre, self.row, self.column, self.rows, self.columns, float(self.is_global)]


def choose_grid(width: int, height: int, max_tiles: int) -> tuple[int, int]:
    """The grid with the most cells, of those that are about as close as any to the image's shape."""
    misfit = {
        grid: abs(grid[1] / grid[0] - width / height) for grid in GRIDS if grid[0] * grid[1] <= max_tiles
    }
    close = [grid for grid in misfit if misfit[grid] <= min(misfit.values()) + RATIO_TOLERANCE]
    return max(close, key=lambda grid: grid[0] * grid[1])


def cut_tiles(width: int, height: int, max_tiles: int) -> list[Tile]:
    """The whole image, then each cell, row by row."""
    rows, columns = choose_grid(width, height, max_tiles)
    tiles = [Tile((0, 0, width, height), (0.5, 0.5), is_global=True)]
    for row in range(rows):
        top, bottom = round(row * height / rows), round((row + 1) * height / rows)
        for column in range(columns):
            left, right = round(column * width / columns), round((column + 1) * width / columns)
            centre = ((left + right) / 2 / width, (top + bottom) / 2 / height)
            tiles.append(Tile((left, top, right, bottom), centre, row, column, rows, columns))
    return tiles
