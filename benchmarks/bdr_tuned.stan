// Bayesian distribution regression with the package's own basis and diagonal algebra.
data {
  int<lower=1> n;
  int<lower=1> d;
  int<lower=1> sizes;
  int<lower=1> components;
  matrix[n, d] features;  // in the eigenbasis
  vector[n] y;
  array[n] int<lower=1, upper=sizes> size_index;
  int<lower=0, upper=1> weighted;
  vector[n] weight;
  matrix[d, d] eigenvectors;
  vector[d] eigenvalues;
  matrix[components, d] loadings;  // in the eigenbasis
  matrix[sizes, components] remaining;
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
  vector[d] weights_raw;
}
model {
  real weights_std = hypot(weight_scale, least_weight_scale);
  vector[d] spread = sqrt(1 + square(weights_std) * eigenvalues);
  vector[d] rotated = weights_std * weights_raw ./ spread;
  vector[sizes] std = sqrt(square(noise) + remaining * square(loadings * rotated));
  target += normal_lpdf(intercept | 0, intercept_std);
  target += normal_lpdf(noise | 0, noise_scale) + log(2);
  target += lognormal_lpdf(weight_scale | log(weight_scale_median), weight_scale_spread);
  target += normal_lpdf(weights_raw | 0, spread);
  if (weighted) {
    vector[n] z = (y - intercept - features * rotated) ./ std[size_index];
    target += -dot_product(weight, square(z) / 2 + log(sqrt(2 * pi()) * std)[size_index]);
  } else {
    target += normal_id_glm_lpdf(y | features, intercept, rotated, std[size_index]);
  }
}
generated quantities {
  vector[d] weights = eigenvectors
    * (weights_raw ./ sqrt(eigenvalues + inv_square(hypot(weight_scale, least_weight_scale))));
}
