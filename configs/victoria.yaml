# A day of Victoria's electricity demand, in half-hours, given that day's temperature and holiday. The data is
# tsibbledata's (O'Hara-Wild, Hyndman, Wang and Godahewa), as skforecast-datasets publishes it.
task: forecast
data:
  path: ../datasets/vic_electricity.csv*
  download: >-
    curl -fL --create-dirs -o {here}/../datasets/vic_electricity.csv
    https://raw.githubusercontent.com/skforecast/skforecast-datasets/main/data/vic_electricity.csv
  targets: Demand
  future: [Temperature, Holiday]
  horizon: 48
model: {quantiles: [0.1, 0.5, 0.9], attention: flash}
