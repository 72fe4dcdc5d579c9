"""The networks, each written once over the back ends' operations, and their configs."""
