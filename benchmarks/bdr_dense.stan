// Bayesian distribution regression as the equations read, with one covariance matrix per bag.
data {
  int<lower=1> n;
  int<lower=1> d;
  matrix[n, d] features;
  array[n] matrix[d, d] covariances;
  vector[n] y;
  real<lower=0> intercept_std;
  real<lower=0> noise_scale;
  real<lower=0> weight_scale_median;
  real<lower=0> weight_scale_spread;
  real<lower=0> least_weight_scale;
}
parameters {
  real intercept;
  real<lower=0> noise;
  real<lower=0> weight_scale;
  vector[d] weights;
}
model {
  vector[n] variance;
  for (i in 1:n) {
    variance[i] = square(noise) + quad_form(covariances[i], weights);
  }
  target += normal_lpdf(intercept | 0, intercept_std);
  target += normal_lpdf(noise | 0, noise_scale) + log(2);
  target += lognormal_lpdf(weight_scale | log(weight_scale_median), weight_scale_spread);
  target += normal_lpdf(weights | 0, hypot(weight_scale, least_weight_scale));
  target += normal_lpdf(y | intercept + features * weights, sqrt(variance));
}
