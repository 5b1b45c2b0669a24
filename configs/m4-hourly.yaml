# The 414 hourly series of the M4 competition (Makridakis, Spiliotis and Assimakopoulos), whose last 48 values are the test.
# The command joins each series' training and test values, and writes them as a long table.
task: forecast
data:
  path: ../datasets/m4-hourly.csv.gz
  download: >-
    mkdir -p {here}/../datasets &&
    curl -fL -w '\n' https://raw.githubusercontent.com/Mcompetitions/M4-methods/master/Dataset/Train/Hourly-train.csv
    https://raw.githubusercontent.com/Mcompetitions/M4-methods/master/Dataset/Test/Hourly-test.csv
    | tr -d '"\r' | sed 's/V1,V2.*//'
    | awk -F, 'BEGIN {print "unique_id,ds,y"} {for (i = 2; i <= NF; i++) if ($i != "") print $1 "," (++n[$1]) "," $i}'
    | gzip > {here}/../datasets/m4-hourly.csv.gz
  id: unique_id
  split: [null, 48, 48]
  season: 24
  context: 336
  horizon: 48
model: {quantiles: [0.1, 0.5, 0.9], attention: flash}
